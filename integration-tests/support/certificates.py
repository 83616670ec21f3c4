"""Certificates for mutual TLS, by openssl."""

import subprocess


def signed(folder, name, authority=None):
    """The paths of a certificate for 127.0.0.1 and of its key; or of an authority's."""
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-nodes", "-days", "2", "-subj", f"/CN={name}", "-out", cert, "-keyout", key]
    if authority:
        command += ["-CA", authority[0], "-CAkey", authority[1]]
        command += [
            "-addext",
            "subjectAltName=IP:127.0.0.1",
            "-addext",
            "basicConstraints=CA:FALSE",
        ]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


def tls_flags(own, authority):
    return ("--shard-tls-cert", own[0], "--shard-tls-key", own[1], "--shard-tls-ca", authority[0])
