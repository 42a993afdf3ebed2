"""What releases promised: saved states that open, and signatures that hold."""
