"""The driver that needs no project: it runs every step for one engine, in this process."""
