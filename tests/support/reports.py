"""Reads a report in a browser, as its user would."""

from playwright.sync_api import expect

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]
PATIENCE = 180_000
expect.set_options(timeout=PATIENCE // 3)


class Report:
    def __init__(self, browser, path, view="", width=1300):
        self.url = path.as_uri()
        self.page = browser.new_page(offline=True, viewport={"width": width, "height": 900})
        self.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        self.page.set_default_timeout(PATIENCE)
        self.errors, self.requests = [], []
        self.page.on("console", lambda each: each.type == "error" and self.errors.append(each.text))
        self.page.on("pageerror", lambda each: self.errors.append(each.stack))
        self.page.on("request", lambda each: self.requests.append(each.url))
        self.page.goto(self.url + view)
        self.wait()

    def wait(self):
        self.page.wait_for_selector("body:not([aria-busy])")

    def close(self):
        """Checks that nothing went wrong, and that the page asked for no other file."""
        self.page.close()
        assert not self.errors
        assert {url for url in self.requests if not url.startswith("data:")} == {self.url}

    def texts(self, selector):
        return self.page.locator(selector).all_inner_texts()

    def rows(self, selector):
        """The visible rows of the tables in an element, each by its columns' titles."""
        rows = self.page.locator(f"{selector} tbody tr:visible").evaluate_all(
            """rows => rows.map(row => [...row.cells].map((cell, n) =>
                [row.closest("table").rows[0].cells[n].innerText, cell.innerText]))"""
        )
        return [{title.strip(): " ".join(text.split()) for title, text in row} for row in rows]

    def plot(self, title):
        """Puts the focus on a plot, which draws it and opens its read-out."""
        plot = self.page.get_by_role("application", name=title, exact=True)
        plot.blur()
        plot.focus()
        return plot

    def drawn(self, title, kind):
        """The x and y values of a plot's `logged`, `smoothed`, `means` or `failures`."""
        traces = self.plot(title).evaluate("plot => plot.data")
        return [(trace["x"], trace["y"]) for trace in traces if trace["meta"] == kind]

    def read_out(self):
        (title,) = self.texts(".read-out strong")
        return title, self.rows(".read-out")

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def tab_to(self, target, key="Tab"):
        for _ in range(100):
            self.press(key)
            if target.evaluate("each => each === document.activeElement"):
                return
        raise AssertionError(f"The keyboard does not reach {target}.")

    def copy(self, title):
        button = self.page.get_by_role("button", name=f"Copy: {title}")
        button.press("Enter")
        expect(button.locator("+ [role=status]")).to_have_text("Copied")
        return self.page.evaluate("navigator.clipboard.readText()")

    def fits(self):
        return self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
