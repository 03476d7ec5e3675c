"""The one table of rules, which turns measurements and limits into checks."""
