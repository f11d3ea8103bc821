// Small parts of the page. Text only ever enters as text nodes.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

// The table is one stop for Tab, and the arrows move between its buttons.
const stop = (className, onclick, ...children) =>
  element("button", { className: `stop ${className}`, tabIndex: -1, onclick }, ...children);
const stateLabel = (word, text = word) => element("span", { className: `state ${word}` }, text);
const wideRow = (className, content) => element("tr", { className },
  element("td", { colSpan: table.rows[0].cells.length }, element("div", { className: "pinned" }, content)));

/** A row that gives way to what `more` returns. The keyboard goes on from the first of those. */
function moreRow(text, more, replaced = (row) => row) {
  const row = wideRow("more", stop("", () => {
    const added = more();
    replaced(row).replaceWith(...added);
    added[0].querySelector(".stop").focus();
  }, text));
  return row;
}

const ageLabel = (age, text = age) => age && element("span", { className: `age ${age}` }, text);

/** A bar for each recent run, oldest first. Its height tells the state, so colour is only a second cue. */
function strip(cell, step = 3) {
  const marks = [...(strips[cells.strip[cell]] ?? "")];
  if (!marks.length) return null;
  const bars = marks.map((mark, night) => {
    const [ink, height] = mark === " " || states[mark] === "skipped" ? ["edge", 1]
      : mark < MISSING ? ["bad", 10] : states[mark] === "passed" ? ["good", 3] : ["doubt", 6];
    return `linear-gradient(var(--${ink}) 0 0) ${night * step}px 100% / ${step - 1}px ${height}px no-repeat`;
  });
  const title = marks.map((mark, night) => `${runs[cells.column[cell]][night]}: ${states[mark] ?? "no result"}`).join("\n");
  const made = element("span", { className: "strip", role: "img", title });
  Object.assign(made.style, { width: `${marks.length * step}px`, background: bars.join() });
  return made;
}

function makeCopy(button) {
  button.hidden = false;
  button.onclick = async () => {
    button.textContent = (await copy(button.previousElementSibling)) ? "Copied" : "Selected: press Ctrl+C";
  };
}

async function copy(code) {
  try {
    await navigator.clipboard.writeText(code.textContent);
    return true;
  } catch {
    // Pages served over plain HTTP have no clipboard API, and a frame may be refused it.
    getSelection().selectAllChildren(code);
    return document.execCommand("copy");
  }
}

document.querySelectorAll(".command button").forEach(makeCopy);
