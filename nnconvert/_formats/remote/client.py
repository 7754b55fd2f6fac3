"""GET requests that are tried again where that may help, and otherwise end in one error."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import sleep
from typing import TypeVar

import httpx2

from nnconvert import __version__
from nnconvert._errors import UnreadableError

T = TypeVar("T")
_HEADERS = {"User-Agent": f"nnconvert/{__version__}", "Accept-Encoding": "identity"}
_TRIES = 3
_LONGEST_WAIT_SECONDS = 10
_BUSY = (429, 500, 502, 503, 504)
_ANSWERS = (200, 206, 416)  # the last is how a server tells that a range lies past the end


class RefusedError(UnreadableError):
    """The server answered, and said no."""

    status = 0
    code = ""  # the Hub's word for the reason


@dataclass(frozen=True)
class Client:
    session: httpx2.Client
    home: httpx2.URL
    home_headers: Mapping[str, str] = field(repr=False)  # they hold the credentials
    advice: Mapping[int | str, str]  # by status, or by the Hub's error code
    timeout: float = 30

    def get(self, url: httpx2.URL, take: Callable[[httpx2.Response], T], byte_range: str | None = None) -> T:
        """What `take` makes of the reply, whose body is not read yet. It is called anew if the connection drops."""
        is_home = (url.scheme, url.netloc) == (self.home.scheme, self.home.netloc)
        # httpx2 itself drops the Authorization header where a redirect leaves the host.
        headers = {**_HEADERS, **(self.home_headers if is_home else {})}
        if byte_range:
            headers["Range"] = f"bytes={byte_range}"
        tries = 0
        while True:
            tries += 1
            wait = 0.25 * tries
            try:
                with self.session.stream(
                    "GET", url, headers=headers, follow_redirects=True, timeout=self.timeout
                ) as reply:
                    if reply.status_code in _ANSWERS:
                        return take(reply)
                    wait = _seconds_asked(reply, wait)
                    if reply.status_code not in _BUSY or tries == _TRIES or wait > _LONGEST_WAIT_SECONDS:
                        raise self._refusal(reply)
            except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
                is_passing = isinstance(error, httpx2.NetworkError | httpx2.RemoteProtocolError)
                if tries == _TRIES or not is_passing:
                    raise UnreadableError(self._failure(error)) from None
            sleep(wait)

    def _refusal(self, reply: httpx2.Response) -> RefusedError:
        status, code = reply.status_code, reply.headers.get("X-Error-Code", "")
        advice = self.advice.get(code) or self.advice.get(status) or "Check the address."
        if status in _BUSY:
            seconds = _seconds_asked(reply, 0)
            advice = f"Try again in {seconds:g} seconds." if seconds else "Try again later."
        error = RefusedError(f"the server answers {status} {httpx2.codes.get_reason_phrase(status)}. {advice}")
        error.status, error.code = status, code
        return error

    def _failure(self, error: Exception) -> str:
        """In our own words, since the library's may quote a header or a signed address."""
        match error:
            case httpx2.TimeoutException():
                return f"the server did not answer within {self.timeout:g} seconds. Try again later."
            case httpx2.ConnectError() | httpx2.ProxyError():
                return f"cannot connect to the server ({error}). {self.advice['unreachable']}"
            case httpx2.NetworkError() | httpx2.RemoteProtocolError():
                return f"the connection broke off before the reply was complete, {_TRIES} times. Try again later."
            case httpx2.TooManyRedirects():
                return "the server redirects without end. Check the address."
            case httpx2.UnsupportedProtocol():
                return "the server redirects to an address that is not http(s), which was not followed."
        return f"the request failed ({type(error).__name__}). Check the address."


def _seconds_asked(reply: httpx2.Response, default: float) -> float:
    asked = reply.headers.get("Retry-After", "")
    return float(asked) if asked.isdecimal() else default
