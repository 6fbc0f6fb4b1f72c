"""The result of an audit in which the devices' guard refused what the server sent."""

from typing import Any, Literal

from fedasr.report.page import Card, Page, Section
from fedasr.report.report import Report


class Stopped(Report):
    """This result says that the devices' guard refused the server's weights.

    No update reached the server, so no attack was tried and nothing was cleared.
    """

    kind: Literal["stopped"] = "stopped"
    verdict: Literal["inconclusive"] = "inconclusive"
    headline: str
    server: str
    reason: str
    config: dict[str, Any]
    command: str

    @property
    def passes(self) -> bool:
        """Returns false, as a gate does not pass where nothing was cleared."""
        return False

    def card(self, title: str, link: str) -> Card:
        return Card(title, self.verdict, self.headline, "no update was sent", link)

    def page(self) -> Page:
        sections = [
            Section("Why", f"For every target, {self.reason}.", in_terminal=True),
            Section("Reproduce it", code=self.command),
        ]
        title = f"fedasr audit: {self.config['model']}, against the server {self.server}"
        return Page(title, self.headline, sections, self.verdict)
