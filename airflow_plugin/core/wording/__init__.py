"""How Quantgate words failures and numbers for its users. Every other package may import this one."""
