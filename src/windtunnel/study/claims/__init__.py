"""What a study's source claims, and whether it holds here."""
