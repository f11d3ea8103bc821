// What a cell opens to.

function detailPanel(test, cell) {
  const { shortened, log, href, repro, message, output, changes = [], kernels, reason } = details[cells.detail[cell]];
  const { name, hardware } = columns[cells.column[cell]];
  const word = wordFor(stateOf(cell), cells.column[cell]);
  const measures = [
    ["time", time(cell)],
    ["tolerance used", tolerance(cell)],
    ["peak GPU memory", memory(cell)],
    ["log", href ? element("a", { href }, log) : log],
    ["parameters", parameters.tests[test.number] && parametersOf(test).join(", ")],
    ["why it ran", reason],
    ["recent runs", strip(cell, 8)],
    ...changes,
  ].filter(([, value]) => value);
  return element("section", { className: `panel ${word}`, ariaLabel: `${test.id}, ${name}` },
    element("h3", {}, stateLabel(word), ageLabel(ageOf(cell)), element("code", {}, test.id),
      element("small", {}, `${name} · ${hardware}`)),
    element("dl", {}, ...measures.map(([label, value]) =>
      element("div", {}, element("dt", {}, label), element("dd", {}, value)))),
    message && stack("message", message),
    output && element("h4", {}, "Output"),
    output && stack("output", output),
    kernels && kernelTable(kernels),
    shortened && element("p", { className: "hint" }, "Shortened to keep this page small. matrix.json has it all."),
    repro ? commandLine(repro.join(test.id)) : element("p", { className: "hint" }, `No repro command: ${whyNoCommand(cell)}.`));
}

function whyNoCommand(cell) {
  if (columns[cells.column[cell]].isImported) return "an imported JUnit file does not record how the test was run";
  if (cells.state[cell] < MISSING) return "it did not fit this page";
  if (cells.state[cell] === MISSING) return "the test has no result; finish its run with --resume";
  return "only a test that crashed, timed out or failed gets one";
}

/** Every second piece is the harness's frames. */
function stack(className, pieces) {
  const fold = (frames) => element("details", { className: "harness" },
    element("summary", {}, "frames of the test harness"), frames);
  return element("pre", { className, tabIndex: 0 }, ...pieces.map((piece, index) => (index % 2 ? fold(piece) : piece)));
}

function kernelTable(kernels) {
  const row = (tag, values) => element("tr", {}, ...values.map((value) => element(tag, {}, value.toLocaleString("en"))));
  const header = row("th", ["kernel", "setting", "shared bytes", "registers", "spilled bytes"]);
  return element("div", { className: "kernels", tabIndex: 0 },
    element("table", {}, header, ...kernels.map((kernel) => row("td", kernel))));
}

function commandLine(command) {
  const button = element("button", { ariaLive: "polite" }, "Copy");
  const line = element("div", { className: "repro" }, element("code", {}, command), button);
  makeCopy(button);
  return line;
}
