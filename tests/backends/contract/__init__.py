"""What every back end must do. Each test here runs through the ``backend`` fixture."""
