"""Programs that show ditfuse in use."""
