"""Other libraries' names and configs, translated onto this one's engine. See docs/migration.md."""
