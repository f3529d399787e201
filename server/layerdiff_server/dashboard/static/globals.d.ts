// Plotly's bundle is a classic script, which sets this.
declare var Plotly: any;
