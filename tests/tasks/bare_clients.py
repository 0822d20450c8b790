"""HTTP clients that have no hook. Each posts a body, and returns the reply's text or raises."""

import asyncio
import gzip
import http.client
import json
import socket
import ssl
from urllib.parse import urlsplit

ROUTE = "/never/heard/of"


def _checked(status, text):
    if status != 200:
        raise RuntimeError(f"{status}: {text}")
    return text


def _tls(where):
    return ssl.create_default_context() if where.scheme == "https" else None


def _request(where, body):
    content = json.dumps(body).encode()
    head = f"POST {ROUTE} HTTP/1.1\r\nHost: {where.netloc}\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content


def _connect(where):
    link = socket.create_connection((where.hostname, where.port))
    return tls.wrap_socket(link, server_hostname=where.hostname) if (tls := _tls(where)) else link


def by_http_client(url, body):
    """It sends its body compressed and in chunks, on a connection that has been used before."""
    where = urlsplit(url)
    kind = http.client.HTTPSConnection if _tls(where) else http.client.HTTPConnection
    connection, content = kind(where.netloc), gzip.compress(json.dumps(body).encode())
    connection.request("POST", "/ordinary", b'{"model": "T"}')
    connection.getresponse().read()
    headers = {"content-encoding": "gzip", "accept-encoding": "gzip"}
    connection.request("POST", ROUTE, iter([content[:9], content[9:]]), headers)
    reply = connection.getresponse()
    content = reply.read()
    return _checked(
        reply.status, (gzip.decompress(content) if reply.getheader("content-encoding") else content).decode()
    )


def by_socket(url, body):
    """It writes and reads in small pieces, and takes a reply that was cut for a whole one."""
    with _connect(where := urlsplit(url)) as link:
        request = _request(where, body)
        link.sendall(request[:4])
        link.sendall(request[4:])
        reply = b"".join(iter(lambda: link.recv(7), b""))
    return _checked(int(reply.split()[1]), reply.decode())


def by_distrusting_at_first(url, body):
    """Its handshake fails for a request with messages, and for no other."""
    if body["messages"]:
        where = urlsplit(url)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        http.client.HTTPSConnection(where.netloc, context=tls).connect()
    return by_socket(url, body)


async def by_asyncio(url, body):
    where = urlsplit(url)
    reader, writer = await asyncio.open_connection(where.hostname, where.port, ssl=_tls(where))
    try:
        writer.write(_request(where, body))
        reply = await reader.read()
    finally:
        writer.close()
    return _checked(int(reply.split()[1]), reply.decode())


def by_uvloop(url, body):
    import uvloop

    return uvloop.run(by_asyncio(url, body))


def by_h2(url, body):
    from h2 import connection, events

    where, client, status, text = urlsplit(url), connection.H2Connection(), 0, b""
    client.initiate_connection()
    head = {":method": "POST", ":scheme": where.scheme, ":authority": where.netloc, ":path": ROUTE}
    client.send_headers(1, list(head.items()))
    client.send_data(1, json.dumps(body).encode(), end_stream=True, pad_length=3)
    with _connect(where) as link:
        link.sendall(client.data_to_send())
        while data := link.recv(4096):
            for event in client.receive_data(data):
                if isinstance(event, events.ResponseReceived):
                    status = int(dict(event.headers)[b":status"])
                text += event.data if isinstance(event, events.DataReceived) else b""
                if isinstance(event, events.StreamEnded):
                    return _checked(status, text.decode())
    return _checked(status, text.decode())
