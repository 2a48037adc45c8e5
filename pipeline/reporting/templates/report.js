// Draws the charts, and over each noisy curve a smoothed one that follows its section's slider.

const MIN_POINTS = 10;  // a shorter curve is left as it is

// Means with Gaussian weights of deviation `width` steps. Each mean is placed at the weighted mean of its steps,
// so the line never lags. Near an end, where the weights are one-sided, the line stops short.
function smoothed({x, y}, width) {
  const line = {x: [], y: []};
  for (const centre of x) {
    const weights = x.map(step => Math.exp(-(((step - centre) / width) ** 2) / 2));
    const total = weights.reduce((sum, weight) => sum + weight);
    const mean = values => values.reduce((sum, value, at) => sum + weights[at] * value, 0) / total;
    line.x.push(mean(x));
    line.y.push(mean(y));
  }
  return line;
}

function withSmoothing(traces, share) {
  const lines = [];
  const raw = traces.map(trace => {
    if (!share || !trace.meta?.noisy || trace.x.length < MIN_POINTS) return {...trace};
    const points = smoothed(trace.meta.means ?? trace, share * (trace.x.at(-1) - trace.x[0]));
    lines.push({...trace, ...points, opacity: 1, line: {...trace.line, width: 2}, hoverinfo: "skip", hovertemplate: null});
    return {...trace, opacity: 0.28, showlegend: false};
  });
  return [...raw, ...lines];
}

document.querySelectorAll(".curves").forEach((section, number) => {
  const slider = section.querySelector("input"), places = section.querySelectorAll(".chart");
  function draw() {
    section.querySelector("output").textContent = Number(slider.value) ? `${slider.value}% of the steps` : "off";
    sections[number].forEach(({data, layout}, at) =>
      Plotly.react(places[at], withSmoothing(data, slider.value / 100), layout, {responsive: true, displayModeBar: false}));
  }
  slider.addEventListener("input", draw);
  draw();
});
