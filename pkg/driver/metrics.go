package driver

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"k8s.io/klog/v2"
)

const listenRetry = 5 * time.Second

var (
	clientMountsDesc = prometheus.NewDesc("exa_csi_client_mounts", "Client mounts that this plugin holds.", nil, nil)
	stuckDesc        = prometheus.NewDesc("exa_csi_stuck_calls", "Calls that have outlived their deadline.", []string{"filesystem"}, nil)
	copyBytesDesc    = prometheus.NewDesc("exa_csi_copy_bytes", "Bytes done by a copy under way.", []string{"name"}, nil)
	copyFilesDesc    = prometheus.NewDesc("exa_csi_copy_files", "Files done by a copy under way.", []string{"name"}, nil)
	trashDesc        = prometheus.NewDesc("exa_csi_trash_entries", "Volumes and snapshots that are deleted and not yet purged.", []string{"root"}, nil)
	configValidDesc  = prometheus.NewDesc("exa_csi_config_valid", "0 while the config file is broken and an older one is in force.", nil, nil)
)

// metrics counts calls, and reads the rest from memory when scraped, so that a scrape cannot hang.
type metrics struct {
	driver    *driver
	calls     *prometheus.CounterVec
	durations *prometheus.HistogramVec
}

func newMetrics(d *driver) *metrics {
	return &metrics{
		driver: d,
		calls:  prometheus.NewCounterVec(prometheus.CounterOpts{Name: "exa_csi_calls_total", Help: "CSI calls, by their gRPC code."}, []string{"method", "code"}),
		durations: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "exa_csi_call_duration_seconds", Help: "How long CSI calls took.", Buckets: prometheus.ExponentialBuckets(0.001, 4, 10),
		}, []string{"method"}),
	}
}

func gauge[T int | int64](out chan<- prometheus.Metric, desc *prometheus.Desc, value T, labels ...string) {
	out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
}

func (m *metrics) collectState(out chan<- prometheus.Metric) {
	d := m.driver
	gauge(out, clientMountsDesc, d.pool.Size())
	for filesystem, count := range d.calls.Stuck() {
		gauge(out, stuckDesc, count, filesystem)
	}
	for name, done := range d.volumes.Copies() {
		gauge(out, copyBytesDesc, done.Bytes, name)
		gauge(out, copyFilesDesc, done.Inodes, name)
	}
	for root, count := range d.volumes.Backlog() {
		gauge(out, trashDesc, count, root)
	}
	valid := 1
	if d.config.Broken() {
		valid = 0
	}
	gauge(out, configValidDesc, valid)
}

// collector is one whose series come and go, and so describes none.
type collector func(chan<- prometheus.Metric)

func (collector) Describe(chan<- *prometheus.Desc)       {}
func (c collector) Collect(out chan<- prometheus.Metric) { c(out) }

// serve answers /metrics in the background until ctx ends.
func (m *metrics) serve(ctx context.Context, endpoint string) error {
	if endpoint == "" {
		return nil
	}
	host, port, err := net.SplitHostPort(endpoint)
	if err == nil {
		_, err = net.LookupPort("tcp", port)
	}
	if err != nil {
		return fmt.Errorf("--http-endpoint %q: want [host]:port: %w", endpoint, err)
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(m.calls, m.durations, collector(m.collectState),
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	if m.driver.api != nil && m.driver.Role != RoleNode {
		registry.MustRegister(collector(newClaimMetrics(ctx, m.driver).collect))
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	server := &http.Server{Addr: net.JoinHostPort(host, port), Handler: mux, ReadHeaderTimeout: 10 * time.Second}
	context.AfterFunc(ctx, func() { server.Close() })
	go func() {
		// Two controllers on one node share its ports. The second serves volumes all the same, and waits for the port.
		for first := true; ctx.Err() == nil; first = false {
			if err := server.ListenAndServe(); first && ctx.Err() == nil {
				klog.ErrorS(err, "Cannot serve metrics yet, and will keep trying")
			}
			select {
			case <-ctx.Done():
			case <-time.After(listenRetry):
			}
		}
	}()
	return nil
}
