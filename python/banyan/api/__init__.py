"""The HTTP routes: each decodes its wire format and encodes the one event stream."""
