"""ONNX Runtime's exceptions, which programs catch by name."""


class Fail(RuntimeError):
    """A model cannot be loaded or run."""


class InvalidArgument(ValueError):
    """A feed, a name or an option does not fit."""


class InvalidGraph(Fail):
    pass


class InvalidProtobuf(Fail):
    """The file is not an ONNX model."""


class NoSuchFile(FileNotFoundError):
    pass


class NotImplemented(Fail):
    pass


class RuntimeException(Fail):
    pass


class EPFail(Fail):
    pass
