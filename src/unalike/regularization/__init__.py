"""Regularize or capture the features of a model's layers through forward hooks."""

from unalike.regularization.attachment import Attachment, attach, attachments, detach
from unalike.regularization.feature_capture import Features, capture

__all__ = ["Attachment", "Features", "attach", "attachments", "capture", "detach"]
