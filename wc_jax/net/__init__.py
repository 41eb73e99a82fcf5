"""Clients as peers on a network: their messages, the sockets that carry them, and the loop that drives one."""
