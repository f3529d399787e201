"""Reading and pointing at the heatmap of a page in the browser."""

_FIGURE = "document.querySelector('.stage .js-plotly-plot')"


def drawn(page):
    """Wait for the heatmap that the address asks for."""
    page.locator(".heatmap[aria-busy=false] .heatmaplayer image").first.wait_for(state="attached")


def trace(page, name="values"):
    drawn(page)
    return page.evaluate(f"name => {_FIGURE}.data.find(trace => trace.name === name)?.z", name)


def row_names(page):
    drawn(page)
    return page.locator(".row-label").evaluate_all("labels => labels.map(label => label.title)")


def cell_centre(page, module, column):
    cells = trace(page)
    page.get_by_title(module, exact=True).evaluate("e => e.scrollIntoView({block: 'center'})")
    box = page.locator(".pointer").bounding_box()
    return (
        box["x"] + box["width"] * (column + 0.5) / len(cells[0]),
        box["y"] + box["height"] * (row_names(page).index(module) + 0.5) / len(cells),
    )


def coloured_columns(page):
    cells = trace(page)
    return [n for n in range(len(cells[0])) if any(line[n] is not None for line in cells)]


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title))
