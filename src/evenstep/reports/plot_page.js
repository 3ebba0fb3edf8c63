// A page with one plot and its text.
document.title = data.title;
document.body.append(make("h1", {}, data.title), make("pre", { class: "notes" }, data.text), plot(data.plot, false));
