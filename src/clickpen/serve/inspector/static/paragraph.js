// Draws a text of any length as a paragraph of short blocks.
//
// A browser lays out a whole block again whenever its text changes, and that takes more than linear time for some
// scripts. So no block is long, and a text that grows changes only its last block.

import { el } from "./dom.js";

const BLOCK = 1000; // characters

const graphemes = new Intl.Segmenter();

// A block ends after a line break if it has one, else after a space, and never inside a character.
function blockEnd(text) {
  const after = (separator) => text.lastIndexOf(separator, BLOCK - 1) + 1;
  return after("\n") || after(" ") || graphemes.segment(text).containing(BLOCK).index || BLOCK;
}

function split(text) {
  const pieces = [];
  let start = 0;
  while (text.length - start > BLOCK) {
    pieces.push(text.slice(start, (start += blockEnd(text.slice(start, start + BLOCK + 2)))));
  }
  return [...pieces, text.slice(start)];
}

const block = (text) => el("span.block", text);

export const paragraph = (text) => el("p", split(text).map(block));

export function appendText(node, text) {
  const [first, ...rest] = split(node.lastChild.textContent + text);
  node.lastChild.textContent = first;
  node.append(...rest.map(block));
}

// The blocks that are the same in the new text stay as they are.
export function replaceText(node, text) {
  const pieces = split(text);
  while (node.children.length > pieces.length) node.lastChild.remove();
  pieces.forEach((piece, index) => {
    const old = node.children[index];
    if (!old) node.append(block(piece));
    else if (old.textContent !== piece) old.textContent = piece;
  });
}
