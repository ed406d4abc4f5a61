"""The result of one of `doctor`'s checks."""

from typing import Literal

import msgspec


class Finding(msgspec.Struct, omit_defaults=True, rename="camel"):
    check: str
    result: Literal["ok", "warn", "fail", "unseen"]
    detail: str
    remedy: str = ""
    must_mend: bool = False  # a warning that makes the command exit with 1, as a failure does

    @property
    def fails(self) -> bool:
        return self.result == "fail" or self.must_mend
