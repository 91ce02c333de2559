"""Files written for users: whole or absent, and never over their work."""
