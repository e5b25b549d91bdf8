from ops.conftest import strict_promotion  # noqa: F401
