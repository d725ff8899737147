"""What a tensor holds."""
