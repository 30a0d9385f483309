// Builds elements and formats values. Whatever a user wrote enters the page only as text.

const byId = (id) => document.getElementById(id);
const distinct = (items) => [...new Set(items)];
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const outOf = (part, whole, noun) => `${part.toLocaleString("en")} of ${counted(whole, noun)}`;

/** Children may come in lists, and those that are null or false are left out. */
function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => (child ?? false) !== false));
  return node;
}

function element(tag, properties = {}, ...children) {
  return fill(Object.assign(document.createElement(tag), properties), children);
}

const quiet = (...children) => element("span", { className: "quiet" }, children);
const trouble = (...children) => element("span", { className: "trouble" }, children);

/** Null stands for a value that was not finite, and undefined for one that was never logged. */
function number(value, digits = 5) {
  if (value === undefined) return "";
  if (value === null) return "not finite";
  if (Number.isInteger(value) && Math.abs(value) < 1e15) return String(value);
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(rounded) >= 1e6 || Math.abs(rounded) < 1e-4 ? rounded.toExponential() : String(rounded);
}

const shownNumber = (value, digits) => (value === null ? trouble(number(value)) : number(value, digits));

function copyable(title, ...content) {
  const block = element("pre", {}, content);
  const outcome = element("span", { className: "quiet", role: "status" });
  const button = element("button", { ariaLabel: `Copy: ${title}` }, "Copy");
  button.onblur = () => fill(outcome);
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(block.textContent);
      fill(outcome, "Copied");
    } catch {
      // A page that is served over plain HTTP has no clipboard.
      getSelection().selectAllChildren(block);
      fill(outcome, "Selected: press Ctrl+C or ⌘C");
    }
  };
  const header = element("header", {}, element("h3", {}, title), button, outcome);
  return element("div", { className: "copyable" }, header, block);
}
