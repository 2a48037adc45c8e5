"""Stack Exchange's HTML as plain text."""

from bs4 import BeautifulSoup


def html_to_text(html: str) -> str:
    """Paragraphs and code blocks, joined by blank lines. Links, lists and inline code keep their text."""
    # The wrapper stops the parser from warning about a post that looks like a URL.
    page = BeautifulSoup(f"<div>{html}</div>", "html.parser")
    for line_break in page.find_all("br"):
        line_break.replace_with("\n")
    edge = "\0"
    for block in page.find_all("pre"):
        block.replace_with(f"{edge}<code>{block.get_text()}</code>{edge}")
    for cell in page.find_all(["td", "th"]):
        cell.append(" ")
    for block in page.find_all(["p", "li", "blockquote", "div", "tr", "h1", "h2", "h3", "h4", "h5", "h6"]):
        block.insert(0, edge)
        block.append(edge)
    return "\n\n".join(filter(None, (part.strip() for part in page.get_text().split(edge))))
