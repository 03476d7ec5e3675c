"""Publishing an earlier model again."""
