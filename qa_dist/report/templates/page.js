"use strict";

const RIGHT_F1 = 100;

function sortByColumn(header) {
  const body = header.closest("table").tBodies[0];
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of header.parentNode.cells) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const compareRows = (...rows) => {
    const [a, b] = rows.map((row) => row.cells[header.cellIndex]);
    const [x, y] = [a.dataset.value, b.dataset.value];
    if (x === undefined) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    return x && y ? sign * (x - y) : !x - !y; // blanks stay last
  };
  body.append(...[...body.rows].sort(compareRows));
}

// A word that ends in a number matches whole values, so `dropout=0.1` is not `dropout=0.15`.
function compileQuery(query) {
  const patterns = query.split(/\s+/).map((word) => {
    const escaped = word.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
    return new RegExp(escaped + (/=.*\d$/.test(word) ? "(?![\\w.])" : ""), "i");
  });
  return (text) => patterns.every((pattern) => pattern.test(text));
}

// A browser restores the controls' values on Back without any event, so `update` also runs then.
function bindControls(controls, update) {
  for (const control of controls) control.addEventListener("input", () => update(control));
  addEventListener("pageshow", () => setTimeout(() => update(controls[0])));
  update(controls[0]);
}

function initializeFilter(section) {
  const input = section.querySelector(".filter");
  bindControls([input], () => {
    const matches = compileQuery(input.value);
    for (const name of section.querySelectorAll(".name")) name.parentNode.hidden = !matches(name.textContent);
    const rows = [...section.querySelector(".leaderboard").tBodies[0].rows];
    const count = rows.filter((row) => !row.hidden).length;
    const status = count ? `${count} of ${rows.length} configurations match.` : "No configuration matches.";
    section.querySelector(".filter-status").textContent = input.value ? status : "";
  });
}

function showCurveValues(details, selectedIndex) {
  const { names, rows } = JSON.parse(details.querySelector("script").textContent);
  const index = selectedIndex || rows.findIndex((values) => values.length);
  details.querySelector(".subject").textContent = names[index];
  const body = details.querySelector("tbody");
  body.replaceChildren();
  for (const values of rows[index]) {
    const row = body.insertRow();
    for (const value of values) {
      const cell = Object.assign(row.insertCell(), { className: "number", textContent: value ?? "" });
      cell.dataset.value = value ?? "";
    }
  }
}

function initializeHighlight(section) {
  const selects = [...section.querySelectorAll(".highlight")];
  const allSeries = [...section.querySelectorAll("[data-series]")];
  if (!selects.length) return;
  bindControls(selects, ({ value }) => {
    for (const select of selects) select.value = value;
    const selected = allSeries.filter((series) => series.dataset.series === value);
    for (const series of [...allSeries, ...selected]) {
      series.classList.toggle("highlighted", series.dataset.series === value);
      series.classList.toggle("dimmed", value !== "" && series.dataset.series !== value);
      series.parentNode.append(series); // the last one is drawn on top
    }
    for (const details of section.querySelectorAll(".curve-values")) showCurveValues(details, value);
  });
}

// Offsets count code points, as Python does, so `characters` is an array and not a string.
function highlightSpans(characters, spans) {
  const boundaries = [...new Set([0, characters.length, ...Object.values(spans).flat()])].sort((a, b) => a - b);
  return boundaries.slice(1).map((end, index) => {
    const element = document.createElement("span");
    element.textContent = characters.slice(boundaries[index], end).join("");
    for (const [name, [from, to]] of Object.entries(spans)) {
      if (from <= boundaries[index] && end <= to) element.classList.add(name);
    }
    return element;
  });
}

function initializeBrowser(root) {
  const select = (selector) => root.querySelector(selector);
  const { passages, questions } = JSON.parse(select("script").textContent);
  let matches = [], position = 0;

  function getAnswer(item, letter) {
    const [start, end, f1, text] = item.answers[item.choices[select(`.choice-${letter}`).value]];
    return { span: [start, end], f1, text, isRight: f1 === RIGHT_F1 };
  }

  function renderExample() {
    select(".position").textContent = matches.length ? `${position + 1} of ${matches.length}` : "No question matches.";
    select(".example").hidden = !matches.length;
    if (!matches.length) return;
    const item = matches[position], characters = [...passages[item.passage]], spans = { gold: item.gold };
    select(".question").textContent = item.question;
    select(".golds").textContent = item.golds.join(" · ") || "(no answer)";
    for (const letter of "ab") {
      const { span, f1, text, isRight } = getAnswer(item, letter);
      spans[`span-${letter}`] = span;
      select(`.answer-${letter}`).textContent = (text ?? characters.slice(...span).join("")) || "(no answer)";
      select(`.score-${letter}`).textContent = `${isRight ? "✓ right" : "✗ wrong"}, F1 ${f1}`;
    }
    select(".passage").replaceChildren(...highlightSpans(characters, spans));
  }

  const modes = {
    all: () => true,
    differ: (a, b) => String([a.span, a.text]) !== String([b.span, b.text]),
    a: (a, b) => a.isRight && !b.isRight,
    b: (a, b) => b.isRight && !a.isRight,
  };
  const movePosition = (step) => { position = (position + step + matches.length) % matches.length || 0; renderExample(); };
  select(".previous").onclick = () => movePosition(-1);
  select(".next").onclick = () => movePosition(1);
  bindControls([...root.querySelectorAll("input, select")], () => {
    const matchesQuery = compileQuery(select("input").value), matchesMode = modes[select(".mode").value];
    matches = questions.filter((item) =>
      matchesMode(getAnswer(item, "a"), getAnswer(item, "b")) && matchesQuery(`${item.question} ${passages[item.passage]}`));
    position = 0;
    renderExample();
  });
}

for (const header of document.querySelectorAll(".sortable th")) header.onclick = () => sortByColumn(header);
for (const section of document.querySelectorAll("section")) {
  initializeFilter(section);
  initializeHighlight(section);
}
document.querySelectorAll(".browser").forEach(initializeBrowser);
