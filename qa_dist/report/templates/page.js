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
    return x && y ? sign * (x - y || a.dataset.tie - b.dataset.tie || 0) : !x - !y; // blanks stay last
  };
  body.append(...[...body.rows].sort(compareRows));
}

const escapePattern = (text) => text.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
const splitWords = (query) => query.split(/\s+/).filter(Boolean);

// A word that ends in a number matches whole values, so `dropout=0.1` is not `dropout=0.15`.
// One with `=` may also be a whole setting.
function compileFilter(query) {
  const tests = splitWords(query).map((word) => {
    const pattern = new RegExp(escapePattern(word) + (/=.*\d$/.test(word) ? "(?![\\w.])" : ""), "i");
    const isSetting = (setting) => setting === word || setting.endsWith(`.${word}`);
    return (name, settings) => pattern.test(name) || (word.includes("=") && settings.some(isSetting));
  });
  return (name, settings) => tests.every((test) => test(name, settings));
}

// Whole words match, except in the scripts that have no spaces between them.
function compileSearch(query) {
  const letter = String.raw`(?![\p{scx=Han}\p{scx=Hira}\p{scx=Kana}\p{scx=Thai}\p{scx=Hang}])[\p{L}\p{M}\p{N}]`;
  const boundary = `(?:(?<!${letter})|(?!${letter}))`;
  return splitWords(query).map((word) => new RegExp(boundary + escapePattern(word) + boundary, "giu"));
}

function findHits(text, patterns) {
  const countCodePoints = (end) => [...text.slice(0, end)].length;
  const matches = patterns.flatMap((pattern) => [...text.matchAll(pattern)]);
  return matches.map((match) => ["hit", [match.index, match.index + match[0].length].map(countCodePoints)]);
}

// A browser restores the controls' values on Back without any event, so `update` also runs then.
function bindControls(controls, update) {
  for (const control of controls) control.addEventListener("input", () => update(control));
  addEventListener("pageshow", () => setTimeout(() => update(controls[0])));
  update(controls[0]);
}

function initializeFilter(section) {
  const input = section.querySelector(".filter");
  const common = JSON.parse(section.querySelector(".common-settings").textContent);
  const settings = new Map([...section.querySelectorAll(".settings tbody tr")].map((row) =>
    [row.cells[0].textContent, [...common, ...[...row.querySelectorAll("code")].map((code) => code.textContent)]]));
  bindControls([input], () => {
    const matches = compileFilter(input.value);
    for (const { parentNode: row, textContent: name } of section.querySelectorAll(".name")) {
      row.hidden = !matches(name, settings.get(name) ?? (settings.size ? [] : common));
    }
    for (const message of section.querySelectorAll(".no-rows")) {
      const { rows } = message.previousElementSibling.tBodies[0];
      message.hidden = !rows.length || [...rows].some((row) => !row.hidden);
    }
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
  const boundaries = [...new Set([0, characters.length, ...spans.flatMap(([, span]) => span)])].sort((a, b) => a - b);
  return boundaries.slice(1).map((end, index) => {
    const element = document.createElement("span");
    element.textContent = characters.slice(boundaries[index], end).join("");
    for (const [name, [from, to]] of spans) {
      if (from <= boundaries[index] && end <= to) element.classList.add(name);
    }
    return element;
  });
}

function initializeBrowser(root) {
  const select = (selector) => root.querySelector(selector);
  const { passages, questions, total } = JSON.parse(select("script").textContent);
  const scope = questions.length < total ? ` among the ${questions.length} on this page` : "";
  let matches = [], position = 0, patterns = [];

  function getAnswer(item, letter) {
    const [start, end, f1, text] = item.answers[item.choices[select(`.choice-${letter}`).value]];
    const getText = () => text ?? [...passages[item.passage]].slice(start, end).join("");
    return { span: [start, end], f1, getText, isRight: f1 === RIGHT_F1 };
  }

  function renderExample() {
    select(".position").textContent = matches.length ? `${position + 1} of ${matches.length}${scope}` : `No question matches${scope}.`;
    select(".example").hidden = !matches.length;
    if (!matches.length) return;
    const item = matches[position], passage = passages[item.passage];
    const spans = [["gold", item.gold], ...findHits(passage, patterns)];
    select(".question").replaceChildren(...highlightSpans([...item.question], findHits(item.question, patterns)));
    select(".golds").textContent = item.golds.join(" · ") || "(no answer)";
    for (const letter of "ab") {
      const { span, f1, getText, isRight } = getAnswer(item, letter);
      spans.push([`span-${letter}`, span]);
      select(`.name-${letter}`).textContent = select(`.choice-${letter}`).selectedOptions[0].dataset.name;
      select(`.answer-${letter}`).textContent = getText() || "(no answer)";
      select(`.score-${letter}`).textContent = `${isRight ? "✓ right" : "✗ wrong"}, F1 ${f1}`;
    }
    select(".passage").replaceChildren(...highlightSpans([...passage], spans));
  }

  const modes = {
    all: () => true,
    differ: (a, b) => a.getText() !== b.getText(),
    a: (a, b) => a.isRight && !b.isRight,
    b: (a, b) => b.isRight && !a.isRight,
  };
  const movePosition = (step) => { position = (position + step + matches.length) % matches.length || 0; renderExample(); };
  select(".previous").onclick = () => movePosition(-1);
  select(".next").onclick = () => movePosition(1);
  bindControls([...root.querySelectorAll("input, select")], () => {
    patterns = compileSearch(select("input").value);
    const matchesQuery = (text) => patterns.every((pattern) => text.search(pattern) >= 0);
    const matchesMode = modes[select(".mode").value];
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
