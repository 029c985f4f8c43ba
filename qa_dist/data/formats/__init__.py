"""Find users' files, and read their containers and layouts."""
