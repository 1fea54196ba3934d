from stridewise.dialects.onnxruntime._session import InferenceSession
from stridewise.dialects.onnxruntime._values import IOBinding, OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
