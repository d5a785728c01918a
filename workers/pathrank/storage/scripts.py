"""Assembly of the Lua scripts in `lua/`."""

import hashlib
from pathlib import Path
from typing import Self

_LUA_DIRECTORY = Path(__file__).parent / "lua"


class LuaScript:
    """The source of a script, and the SHA-1 digest under which Redis caches it."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()

    @classmethod
    def from_files(cls, *file_names: str, flags: str | None = "", constants: str = "") -> Self:
        """Concatenate files of `lua/` into one script, because a Redis script cannot import another.

        `flags` are Redis script flags, such as "allow-oom", or None for a script without a shebang. `constants` is Lua
        source that precedes the files.
        """
        shebang = "" if flags is None else f"#!lua flags={flags}"
        body = "".join((_LUA_DIRECTORY / file_name).read_text(encoding="utf-8") for file_name in file_names)
        return cls(f"{shebang}\n{constants}{body}")
