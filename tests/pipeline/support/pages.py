"""Read and work `matrix.html` in a browser."""


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def open_cell(page, label):
    page.locator(f".cell[aria-label^='{label}']").dispatch_event("click")


def pasted(page):
    page.fill("#search", "")
    page.keyboard.press("Control+V")
    return page.input_value("#search")
