// Grafana's own types, joined up: its `Panel` leaves the options of each kind of panel open.
import type * as grafana from '@grafana/schema';
import type * as stat from '@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen';
import type * as table from '@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen';
import type * as graph from '@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen';

// JSON holds an enum's value, not its member.
type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;

// The package has no types for the Prometheus data source, so these two are ours.
interface Query extends grafana.DataQuery {
  expr: string;
  range: boolean;
  instant?: boolean;
  format?: 'table';
  legendFormat?: string;
}

interface Annotation extends grafana.AnnotationQuery {
  expr: string;
  step: string;
  useValueForTime: boolean;
  titleFormat: string;
  textFormat: string;
  tagKeys: string;
}

interface Panel<Options, Custom> extends Omit<grafana.Panel, 'options' | 'fieldConfig' | 'targets'> {
  options: Options;
  targets: Query[];
  fieldConfig: Omit<grafana.FieldConfigSource, 'defaults'> & {
    defaults: Omit<grafana.FieldConfig, 'custom'> & { custom?: Custom };
  };
}

export interface Panels {
  row: Json<grafana.RowPanel>;
  stat: Json<Panel<stat.Options, never>>;
  table: Json<Panel<table.Options, table.FieldConfig>>;
  timeseries: Json<Panel<graph.Options, graph.FieldConfig>>;
}

export type Dashboard = Json<Omit<grafana.Dashboard, 'annotations'> & { annotations: { list: Annotation[] } }>;
