"""Drawing the controller's answers: tables, charts and screens."""
