"""Joins a host and a port. The commands that call a server import no other settings."""

import ipaddress


def with_port(address: str, port: int) -> str:
    """Appends the port, unless the address already has one or is a Unix socket."""
    try:
        return f"[{ipaddress.IPv6Address(address.strip('[]'))}]:{port}"
    except ValueError:
        return address if ":" in address else f"{address}:{port}"
