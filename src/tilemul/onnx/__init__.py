"""ONNX models as native programs, behind ONNX Runtime's interface."""

from ..core.extras import require

require("onnx", "onnx")

from .session import InferenceSession, SessionOptions  # noqa: E402

__all__ = ["InferenceSession", "SessionOptions"]
