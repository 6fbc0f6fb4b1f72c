"""The HTML of a page. It is kept in the source, as Flower's app bundle drops HTML files."""

PAGE = """\
{# A browser would break an interval at its hyphen. -#}
{% macro unbroken(text) -%}
{% if text | length < 17 %}<span class="short">{{ text }}</span>
{%- elif " " in text %}{% for word in text.split() %}{{ unbroken(word) }} {% endfor %}
{%- else %}{{ text }}{% endif %}
{%- endmacro -%}
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'">
<title>{{ page.title }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 62rem; margin: 0 auto; padding: 1.5rem 1rem 4rem; overflow-wrap: anywhere; }
h1 { font-size: 1.1rem; color: #55606e; margin: 0 0 .75rem; }
h2 { font-size: 1.2rem; margin: 2.25rem 0 .25rem; }
.lead { font-size: 1.15rem; padding: 1rem 1.25rem; background: #f4f6f8;
        border-left: .4rem solid #55606e; }
.lead strong { display: block; font-size: 1.7rem; }
.leaks { border-color: #b3261e; } .leaks strong { color: #b3261e; }
.inconclusive { border-color: #946200; } .inconclusive strong { color: #946200; }
.not-detected { border-color: #1d6b45; } .not-detected strong { color: #1d6b45; }
.figures { display: flex; flex-wrap: wrap; gap: 1rem; align-items: flex-start; }
.scroll { overflow-x: auto; max-width: 100%; }
img { max-width: 100%; }
table { border-collapse: collapse; margin: .75rem 0; font-size: .9rem; overflow-wrap: normal;
        font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .3rem .9rem .3rem 0; border-bottom: 1px solid #dde2e8; }
th { vertical-align: bottom; } caption { text-align: left; font-weight: 600; }
.short { white-space: nowrap; }
@media (max-width: 40rem) { .long { min-width: 18rem; } }
pre { white-space: pre-wrap; background: #f4f6f8; padding: .75rem 1rem; font-size: .85rem; }
.card { display: grid; grid-template-columns: 8.5rem 7.5rem 1fr 16.5rem; gap: .1rem 1rem;
        padding: .7rem 0; border-bottom: 1px solid #dde2e8; }
.card a { font-weight: 600; color: inherit; }
@media screen and (max-width: 52rem) {
  .card { grid-template-columns: 1fr auto; } .card span, .card b { grid-column: 1 / -1; } }
@media print {
  body { font-size: 9pt; line-height: 1.35; padding: 0; } ul, p, pre { margin-block: .3rem; }
  h2 { font-size: 11pt; margin-top: .7rem; break-after: avoid; }
  .lead { font-size: 11pt; padding-block: .4rem; } .lead strong { font-size: 15pt; }
  .card { grid-template-columns: 6.5rem 5rem 1fr 12.5rem; padding: .35rem 0; }
  .card, .lead, tr, img { break-inside: avoid; } .scroll { overflow: visible; }
  table { font-size: 9pt; } th, td { padding-block: .1rem; } }
</style>
</head>
<body>
<nav></nav>
<h1>{{ page.title }}</h1>
<p class="lead {{ page.verdict | replace(' ', '-') }}">
{%- if page.verdict %}<strong>Verdict: {{ page.verdict }}</strong> {% endif %}{{ page.lead }}</p>
{% if page.grounds %}<p>{{ page.grounds }}</p>{% endif %}
{% for section in sections %}
{% if section.title %}<h2>{{ section.title }}</h2>{% endif %}
{% for card in section.cards %}<div class="card {{ card.verdict | replace(' ', '-') }}">
<a href="{{ card.link }}">{{ card.title }}</a> <strong>{{ card.verdict }}</strong>
<span>{{ card.sentence }}</span> <b>{{ card.figure }}</b></div>
{% endfor %}
{% if section.text %}<p>{{ section.text }}</p>{% endif %}
{% if section.figures %}<div class="figures">
{% for figure in section.figures %}<img alt="{{ figure.description }}" src="{{ figure.uri }}">
{% endfor %}</div>{% endif %}
{% if section.players %}<div class="figures">
{% for player in section.players %}<label>{{ player.label }}<br>
<audio controls src="{{ player.uri(folder) }}"></audio></label>
{% endfor %}</div>{% endif %}
{% for table in section.tables.values() %}<div class="scroll"><table>
{% if table.caption %}<caption>{{ table.caption }}</caption>{% endif %}
<tr>{% for cell in table.header %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in table.text_rows %}<tr>
{%- for cell in row %}<td{% if cell | length > 30 %} class="long"{% endif %}>
{{- unbroken(cell) }}</td>{% endfor %}</tr>
{% endfor %}</table></div>{% endfor %}
{% if section.points %}<ul>{% for point in section.points %}<li>{{ point }}</li>{% endfor %}</ul>
{% endif %}
{% if section.code %}<pre>{{ section.code }}</pre>{% endif %}
{% endfor %}
</body>
</html>
"""
# A notebook has styles of its own, and would typeset what stands between two dollar signs.
SUMMARY = """\
<div class="tex2jax_ignore mathjax_ignore">
<p>{% if page.verdict %}<b>Verdict: {{ page.verdict }}.</b> {% endif %}{{ page.lead }}</p>
{% if page.grounds %}<p>{{ page.grounds }}</p>{% endif %}
{% for section in sections %}
{% if section.title %}<h4>{{ section.title }}</h4>{% endif %}
{% if section.cards %}<table>
{% for card in section.cards %}<tr><th>{{ card.title }}</th><td>{{ card.verdict }}</td>
<td>{{ card.sentence }}</td><td>{{ card.figure }}</td></tr>
{% endfor %}</table>{% endif %}
{% if section.text %}<p>{{ section.text }}</p>{% endif %}
{% for table in section.tables.values() %}<table>
<thead><tr>{% for cell in table.header %}<th>{{ cell }}</th>{% endfor %}</tr></thead><tbody>
{% for row in table.text_rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</tbody></table>{% endfor %}
{% for figure in section.figures %}<img alt="{{ figure.description }}" src="{{ figure.uri }}">
{% endfor %}
{% if section.points %}<ul>{% for point in section.points %}<li>{{ point }}</li>{% endfor %}</ul>
{% endif %}
{% endfor %}
</div>
"""
