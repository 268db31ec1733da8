"""What hooks share."""
