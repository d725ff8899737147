"""Views that stay alive."""
