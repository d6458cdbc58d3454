"""Publishing to an MQTT broker, and taking a facility's signals from it."""
