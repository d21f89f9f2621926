"""Why a transfer failed. These end up in a transfer's `error`; only bad calls raise."""

from kvcache import KVFenceError


class TransferError(KVFenceError):
    pass


class Aborted(TransferError):
    """This side or the peer gave the transfer up."""


class TimedOut(Aborted):
    pass


class Refused(TransferError):
    """The peers cannot work together. The message names the difference."""


class LinkError(TransferError):
    """A link could not reach the peer, or could not deliver the bytes."""


class BadMessage(TransferError):
    """The peer is wrong."""
