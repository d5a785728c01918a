// Evaluated in the page. Returns a description of each text that is cut off or has too little contrast, and of any
// horizontal scrolling.
() => {
  // WCAG AA for normal text. It is applied to large text too.
  const MIN_CONTRAST = 4.5;
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});

  /** Paints `layers`, which are [CSS color, opacity], from first to last, and returns the relative luminance. */
  function computeLuminance(layers) {
    for (const [color, opacity] of [["white", 1], ...layers]) {
      canvas.fillStyle = color;
      canvas.globalAlpha = opacity;
      canvas.fillRect(0, 0, 1, 1);
    }
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data]
      .map(byte => byte / 255)
      .map(value => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  }

  function listAncestors(element) {
    return element ? [...listAncestors(element.parentElement), element] : [];
  }

  function computeContrast(element) {
    const styles = listAncestors(element).map(ancestor => getComputedStyle(ancestor));
    const backgrounds = styles.map(style => [style.backgroundColor, 1]);
    const opacity = styles.reduce((product, style) => product * style.opacity, 1);
    const luminances = [backgrounds, [...backgrounds, [styles.at(-1).color, opacity]]].map(computeLuminance);
    return (Math.max(...luminances) + 0.05) / (Math.min(...luminances) + 0.05);
  }

  /** Returns whether the text extends sideways beyond its card, or beyond an ancestor that clips it. */
  function isCutOff(textNode) {
    const range = new Range();
    range.selectNode(textNode);
    const {left, right} = range.getBoundingClientRect();
    return listAncestors(textNode.parentElement)
      .filter(ancestor => ancestor.matches("html, .card") || getComputedStyle(ancestor).overflowX !== "visible")
      .map(ancestor => ancestor.getBoundingClientRect())
      .some(bounds => left < bounds.left - 1 || right > bounds.right + 1);
  }

  const {scrollWidth, clientWidth} = document.documentElement;
  const problems = scrollWidth > clientWidth ? ["the page scrolls sideways"] : [];
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const textNode = walker.currentNode;
    const text = textNode.data.trim().slice(0, 40);
    if (!text || !textNode.parentElement.checkVisibility()) continue;
    if (computeContrast(textNode.parentElement) < MIN_CONTRAST) problems.push(`low contrast: ${text}`);
    if (isCutOff(textNode)) problems.push(`cut off: ${text}`);
  }
  return problems;
}
