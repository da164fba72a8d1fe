"""Names what the scheduler did in a step, so that a test can insist that it happened."""

from typing import NamedTuple


class Piece(NamedTuple):
    """A request's part of a step."""

    request: str
    start: int
    tokens: int
    prompt_tokens: int
    first_block: int

    @property
    def decodes(self):
        return self.start >= self.prompt_tokens


def scheduling_features(pieces, previous):
    """`previous` has each request's last piece before this step."""
    decodes = [piece for piece in pieces if piece.decodes]
    if 0 < len(decodes) < len(pieces):
        yield "mixed step"
    if len(decodes) == len(pieces) > len({piece.first_block for piece in decodes}):
        yield "decodes that share a prefix"
    for piece in pieces:
        last = previous.get(piece.request)
        if piece.start and not piece.decodes:
            yield "chunked prefill" if last else "prefix hit"
        if last and last.decodes:
            if piece.start > last.start + 1:
                yield "accepted draft"
            if piece.start < last.start + last.tokens:
                yield "rejected draft"
