"""SoftTargetLoss itself: options, modes, devices and saved state."""
