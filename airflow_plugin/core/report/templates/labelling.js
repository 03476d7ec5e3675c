"use strict";
const byId = (id) => document.getElementById(id);
const { samples, others, names, cells, areFlags, noClass } = JSON.parse(byId("content").textContent);
const labels = samples.map(() => null);
let place = 0;
let isSaved = true;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function view(sample) {
  if (sample.image) return element("img", { src: `data:image/jpeg;base64,${sample.image}`, alt: `Sample ${sample.id}` });
  if (sample.sound) return element("audio", { src: `data:audio/wav;base64,${sample.sound}`, controls: true, autoplay: true });
  if (!sample.row) return element("p", {}, sample.text);
  const rows = sample.row.map(([name, value]) => element("tr", {}, element("th", {}, name), element("td", {}, value)));
  return element("table", {}, ...rows);
}

function choices() {
  return [...new Set([...samples[place].choices, ...(labels[place] ?? [])])];
}

// A class's key is its number where all have one, as with digits. Otherwise the keys count the choices from 1.
function keyOf(position) {
  return position > 9 ? "" : String(names.length <= 10 ? position : (position + 1) % 10);
}

function show(isNewSample) {
  const count = labels.filter(Boolean).length;
  byId("progress").textContent = `Sample ${place + 1} of ${samples.length} (${samples[place].id}). You have labelled ${count}.`;
  if (isNewSample) byId("sample").replaceChildren(view(samples[place]));
  const buttons = choices().map((number, position) => {
    const key = keyOf(position) === names[number] ? [] : [element("kbd", {}, keyOf(position))];
    const button = element("button", { onclick: () => choose(number) }, ...key, names[number]);
    button.setAttribute("aria-pressed", String(labels[place]?.includes(number) ?? false));
    return button;
  });
  byId("choices").replaceChildren(...buttons);
}

function move(step) {
  place = Math.min(samples.length - 1, Math.max(0, place + step));
  show(true);
}

function set(label) {
  labels[place] = label;
  isSaved = false;
  show(false);
}

function choose(number) {
  const chosen = areFlags ? (labels[place] ?? []) : [];
  set(chosen.includes(number) ? chosen.filter((other) => other !== number) : [...chosen, number]);
  if (!areFlags) move(1);
}

function finish() {
  set(labels[place] ?? []);
  move(1);
}

function save() {
  const quote = (text) => `"${text.replaceAll('"', '""')}"`;
  const cell = (label) => (label ? quote(label.map((number) => cells[number]).join(";") || noClass) : "");
  const rows = [...samples.map((sample, row) => `${quote(sample.id)},${cell(labels[row])}`), ...others.map((id) => `${quote(id)},`)];
  const file = new Blob([`\ufeffsample_id,label\n${rows.join("\n")}\n`], { type: "text/csv" });
  element("a", { href: URL.createObjectURL(file), download: "labelled.csv" }).click();
  isSaved = true;
}

const actions = { back: () => move(-1), pass: () => move(1), done: finish, clear: () => set(null), save };
const keys = { ArrowLeft: "back", ArrowRight: "pass", Delete: "clear", Backspace: "clear", s: "save", S: "save" };
for (const [id, action] of Object.entries(actions)) byId(id).onclick = action;
byId("done").hidden = !areFlags;
byId("other-label").hidden = names.length <= 10;
byId("names").append(...names.map((name) => element("option", { value: name })));
byId("other").onchange = ({ target }) => {
  const number = names.indexOf(target.value);
  if (number < 0) return;
  target.value = "";
  target.blur();
  choose(number);
};
document.onkeydown = (event) => {
  if (event.target === byId("other") || event.ctrlKey || event.metaKey || event.altKey) return;
  const position = choices().findIndex((_, position) => keyOf(position) === event.key);
  if (position >= 0) choose(choices()[position]);
  else if (keys[event.key]) actions[keys[event.key]]();
  else if (event.key === "Enter" && areFlags && event.target.tagName !== "BUTTON") finish();
  else if (event.key === "/" && names.length > 10) byId("other").focus();
  else return;
  event.preventDefault();
};
window.onbeforeunload = (event) => {
  if (!isSaved) event.preventDefault();
};
window.focus(); // In a frame, the keys would go to the page around it.
show(true);
