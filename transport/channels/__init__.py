"""The control channel. Senders listen, and receivers dial them. `Network` checks the settings, and picks one."""
