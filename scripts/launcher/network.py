"""What the kernel knows of this machine's interfaces and ports. Nothing is sent."""

import errno
import fcntl
import ipaddress
import socket
import struct

SIOCGIFADDR = 0x8915
ADDRESS_BYTES = slice(20, 24)  # of the IPv4 address, in a struct ifreq
LOOPBACK_INTERFACE = "lo"
EVERY_ADDRESS = ("0.0.0.0", "::")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def interface_for(host: str) -> str | None:
    """The interface that holds the address, else the first outward one."""
    if is_loopback(host):
        return LOOPBACK_INTERFACE
    outward = {name: address for name, address in interface_addresses().items() if not address.startswith("127.")}
    return next((name for name, address in outward.items() if address == host), next(iter(outward), None))


def interface_addresses() -> dict[str, str]:
    addresses = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            try:
                reply = fcntl.ioctl(handle, SIOCGIFADDR, struct.pack("256s", name.encode()))
            except OSError:  # it has no IPv4 address
                continue
            addresses[name] = socket.inet_ntoa(reply[ADDRESS_BYTES])
    return addresses


def check_port_is_free(host: str, port: int) -> None:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as handle:
        handle.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # a server that just stopped is no obstacle
        try:
            handle.bind((host, port))
        except OSError as error:
            cause = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be served on ({error.strerror})"
            raise ValueError(f"{host}:{port} {cause}; choose another address with -a") from None
