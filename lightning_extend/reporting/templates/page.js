// Makes every table sortable, and the long ones searchable.
const collator = new Intl.Collator(undefined, { numeric: true });

for (const table of document.querySelectorAll("table")) {
  const body = table.tBodies[0];
  const headers = [...table.tHead.rows[0].cells];

  headers.forEach((header, column) => {
    const numeric = header.classList.contains("number");
    const key = (row) => (numeric ? row.cells[column].dataset.value : row.cells[column].textContent);
    const button = document.createElement("button");
    button.append(...header.childNodes);
    header.append(button);
    button.addEventListener("click", () => {
      const descending = header.ariaSort ? header.ariaSort === "ascending" : numeric;
      for (const other of headers) other.ariaSort = null;
      header.ariaSort = descending ? "descending" : "ascending";
      const rows = [...body.rows].sort((first, second) => {
        const [a, b] = [key(first), key(second)];
        if (a === "" || b === "") return (a === "") - (b === ""); // what was not measured stays last
        return (descending ? -1 : 1) * (numeric ? a - b : collator.compare(a, b));
      });
      body.replaceChildren();
      for (const row of rows) body.append(row);
    });
  });

  if (body.rows.length > 15) {
    const search = Object.assign(document.createElement("input"), { type: "search", placeholder: "Filter rows" });
    search.ariaLabel = "Filter rows";
    table.parentElement.before(search);
    search.addEventListener("input", () => {
      const wanted = search.value.toLowerCase();
      for (const row of body.rows) {
        row.hidden = ![...row.cells].some((cell) => cell.textContent.toLowerCase().includes(wanted));
      }
    });
  }
}
