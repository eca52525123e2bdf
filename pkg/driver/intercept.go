package driver

import (
	"context"
	"path"
	"strings"
	"time"

	"github.com/kubernetes-csi/csi-lib-utils/protosanitizer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/klog/v2"

	"github.com/exascaler-csi/exascaler-csi/pkg/internal/problem"
)

var codeOfKind = map[problem.Kind]codes.Code{
	problem.Unknown:     codes.Internal,
	problem.Invalid:     codes.InvalidArgument,
	problem.NotFound:    codes.NotFound,
	problem.Exists:      codes.AlreadyExists,
	problem.Refused:     codes.FailedPrecondition,
	problem.OutOfRange:  codes.OutOfRange,
	problem.Exhausted:   codes.ResourceExhausted,
	problem.Busy:        codes.Aborted,
	problem.Unavailable: codes.Unavailable,
	problem.Late:        codes.DeadlineExceeded,
}

// maxMessage keeps a message that quotes a huge request within what a log line and an event can hold.
const maxMessage = 4096

func toStatus(err error) *status.Status {
	if s, ok := status.FromError(err); ok {
		return s
	}
	return status.New(codeOfKind[problem.Of(err)], clip(strings.ReplaceAll(err.Error(), "\n", "; ")))
}

func clip(text string) string {
	if len(text) > maxMessage {
		text = text[:maxMessage] + "..."
	}
	return strings.ToValidUTF8(text, "?")
}

// polled reports whether a call only reads. Those come all the time, and are logged only on request.
func polled(method string) bool {
	return method == "Probe" || strings.Contains(method, "Get") || strings.Contains(method, "List")
}

// intercept logs and counts a call, and gives its error a code.
func (m *metrics) intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	method, began := path.Base(info.FullMethod), time.Now()
	response, err := handler(ctx, request)
	result, took := toStatus(err), time.Since(began)
	m.calls.WithLabelValues(method, result.Code().String()).Inc()
	m.durations.WithLabelValues(method).Observe(took.Seconds())

	verbose := klog.V(4).Enabled() || m.driver.config.Current().Debug
	if err == nil && polled(method) && !verbose {
		return response, nil
	}
	details := []any{"took", took, "request", clip(protosanitizer.StripSecrets(request).String())}
	if err != nil {
		klog.ErrorS(result.Err(), method, details...)
		return nil, result.Err()
	}
	if verbose {
		details = append(details, "response", clip(protosanitizer.StripSecrets(response).String()))
	}
	klog.InfoS(method, details...)
	return response, nil
}
