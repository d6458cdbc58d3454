"""Sending alerts to webhooks, Alertmanager and Slack."""
