// A click on a column's name sorts its table: by number where the cells are numbers.
const numberOf = (text) => Number(text.replace(/[,%]/g, "").replace("inf", "Infinity") || NaN);
const collator = new Intl.Collator("en", { numeric: true });

function compare(a, b) {
  const [x, y] = [numberOf(a), numberOf(b)];
  if (Number.isNaN(x) && Number.isNaN(y)) return collator.compare(a, b);
  return Number.isNaN(x) ? -1 : Number.isNaN(y) ? 1 : (x > y) - (x < y);
}

for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "descending" ? 1 : -1;
    for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const body = heading.closest("table").tBodies[0];
    const text = (row) => row.cells[heading.cellIndex].textContent;
    body.append(...[...body.rows].sort((a, b) => sign * compare(text(a), text(b))));
  });
}
